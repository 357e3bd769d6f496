// Drives the server at argv[2] with the official client, which rejects any event out of order.
import { HttpAgent } from "@ag-ui/client";

async function converse(name, text, ...payloads) {
  const agent = new HttpAgent({ url: `${process.argv[2]}/agui/${name}` });
  const reasons = [];
  agent.addMessage({ id: "m", role: "user", content: text });
  await agent.runAgent({}, { onRunErrorEvent: ({ event }) => void reasons.push(event.code) });
  for (const payload of payloads) {
    const open = agent.pendingInterrupts;
    reasons.push(...open.map((interrupt) => interrupt.reason));
    const resume = open.map(({ id }) => ({ interruptId: id, status: "resolved", payload }));
    await agent.runAgent({ resume });
  }
  const messages = agent.messages.slice(1).map((m) => `${m.role}: ${m.content ?? ""}`);
  console.log(JSON.stringify({ reasons, messages }));
}

await converse("shop", "hello");
await converse("shop", "refund 7", { approved: true });
await converse("shop", "ask", "Oslo");
await converse("shop", "stumble");
await converse("shop", "fail");
const painter = new HttpAgent({ url: `${process.argv[2]}/agui/shop` });
const tools = [{ name: "paint", description: "Paints the page", parameters: { type: "object" } }];
painter.addMessage({ id: "m", role: "user", content: "paint" });
await painter.runAgent({ tools });
const { name, toolCalls } = painter.messages.at(-1);
painter.addMessage({ id: "r", role: "tool", toolCallId: toolCalls[0].id, content: "painted" });
await painter.runAgent({ tools });
painter.addMessage({ id: "n", role: "user", content: "thanks" });
await painter.runAgent({ tools });
const shown = painter.messages.slice(2).map((m) => m.content);
console.log(JSON.stringify({ reasons: [name], messages: shown }));
await converse("panel", "hello");
