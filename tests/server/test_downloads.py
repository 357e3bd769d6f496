"""The files that a run made, over real HTTP."""

import base64

from retinue import FunctionAgent, Media
from retinue.server import create_app
from tests.server.harness import Served, send

FILES = [
    Media.from_bytes(b"a,b", "résumé.csv"),
    Media.from_bytes(b"<script>1</script>", 'x"\r\nSet-Cookie: a/../b.html'),
    Media.from_bytes(b"<svg/>", "logo.svg"),
    Media("text/plain\r\nSet-Cookie: a", "YQ=="),
]


def test_files_are_listed_and_download_as_inert_attachments():
    agent = FunctionAgent(lambda ctx: [ctx.media[0].mime_type, *FILES], name="clerk")
    sent = {"data": base64.b64encode(b"1").decode(), "mime_type": "audio/wav"}
    with Served(create_app(agent)) as server:
        result = send(server, "go", media=[sent]).json()
        path = f"/api/sessions/s/runs/{result['run_id']}/media"
        got = [server.http.get(f"{path}/{number}") for number in range(4)]
        missing = [f"{path}/4", f"{path}/-1", f"{path}/x", "/api/sessions/s/runs/no/media/0"]
        assert [server.http.get(each).status_code for each in missing] == [404] * 4

    assert result["output"][0] == "audio/wav"
    assert result["media"][0] == {"name": "résumé.csv", "mime_type": "text/csv", "size": 3}
    assert [each.content for each in got] == [each.content for each in FILES]
    types = [each.headers["content-type"] for each in got]
    assert types == ["text/csv", *["application/octet-stream"] * 3]
    assert got[0].headers["content-disposition"].endswith("r%C3%A9sum%C3%A9.csv")
    for each in got:
        assert each.headers["content-disposition"].startswith("attachment; ")
        assert each.headers["x-content-type-options"] == "nosniff"
        assert "set-cookie" not in each.headers
