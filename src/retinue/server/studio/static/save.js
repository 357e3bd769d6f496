// A run as a pytest file, to download.

import { studio } from "./api.js";
import { dialog, h, icon } from "./dom.js";

export async function saveAsTest(id, run) {
  const { name, text } = await studio("test", { id, run });
  const href = URL.createObjectURL(new Blob([text], { type: "text/x-python" }));
  const box = dialog(
    ".save",
    "Save as test",
    h(
      "p.muted",
      "This test replays the session up to this turn, with no model and no key. It fails if a request, the route, an approval or any reply changes. Tools and steps are replayed, so it does not test their code. Put it anywhere in your project.",
    ),
    h("pre", { tabindex: 0 }, text.slice(0, text.indexOf("\n\n\n# An exported session"))),
    h(
      "p.muted",
      "The recording follows in the same file. It holds the whole conversation and state, so read it before you commit it.",
    ),
    h(
      ".row",
      h("code.gist", `pytest ${name}`),
      h("span.gap"),
      h("a.button.primary", { href, download: name, autofocus: true }, icon("test"), "Download"),
    ),
  );
  box.addEventListener("close", () => URL.revokeObjectURL(href));
}
