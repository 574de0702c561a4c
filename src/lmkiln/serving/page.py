"""The chat page. It talks to the server's own routes, and shows every message as plain text."""

import base64
import hashlib

STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 46rem; height: 100dvh; margin: 0 auto; padding: 1rem; box-sizing: border-box;
       display: flex; flex-direction: column; gap: .6rem }
header, form { display: flex; gap: .6rem; align-items: center }
h1 { flex: 1; margin: 0; font-size: 1rem; overflow-wrap: anywhere }
#log { flex: 1; overflow-y: auto; display: flex; flex-direction: column; gap: .6rem }
#log p { margin: 0; padding: .5rem .8rem; max-width: 85%; border-radius: .8rem;
         white-space: pre-wrap; overflow-wrap: anywhere }
.user { align-self: end; background: #2563eb; color: white }
.assistant { align-self: start; background: #8882 }
#status { min-height: 1.5em; font-size: .9rem; opacity: .8 }
textarea { flex: 1; resize: none }
textarea, button { font: inherit; padding: .5rem .8rem }
"""

SCRIPT = r"""
const $ = (id) => document.getElementById(id);
let messages = [], key = "", running = null;

async function call(path, body, signal) {
  const headers = {"Content-Type": "application/json", Authorization: `Bearer ${key}`};
  const method = body ? "POST" : "GET";
  const response = await fetch(path, {method, headers, signal, body: JSON.stringify(body)});
  if (response.ok) return response;
  if (response.status === 401 && (key = prompt("This server's API key:"))) {
    return call(path, body, signal);
  }
  const {error} = await response.json();
  throw Object.assign(new Error(error.message), {code: error.code});
}

async function modelName() {
  return $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
}

function show(role, text) {
  const bubble = Object.assign(document.createElement("p"), {className: role, textContent: text});
  $("log").append(bubble);
  bubble.scrollIntoView();
  return bubble;
}

async function ask(model, turns, signal) {
  try {
    return await call("v1/chat/completions",
      {model, messages: turns, stream: true, temperature: 0.8, top_k: 50}, signal);
  } catch (error) {
    if (error.code !== "context_length_exceeded" || turns.length < 3) throw error;
    $("status").textContent = "The earliest turns no longer fit in the model's context.";
    turns.splice(0, 2);
    return ask(model, turns, signal);
  }
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const events = (rest + chunk.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event !== "data: [DONE]")) {
      const {error, choices} = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      yield choices[0];
    }
  }
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  const content = $("text").value;
  if (running || !content.trim()) return;
  const {signal} = running = new AbortController(), turns = [...messages, {role: "user", content}];
  const question = show("user", content), answer = show("assistant", "");
  $("text").value = $("status").textContent = "";
  $("send").disabled = true;
  try {
    for await (const choice of choices(await ask(await modelName(), turns, signal))) {
      answer.textContent += choice.delta.content;
      answer.scrollIntoView(false);
      if (choice.finish_reason === "length") $("status").textContent = "The reply was cut short.";
    }
    messages = [...turns, {role: "assistant", content: answer.textContent}];
  } catch (error) {
    question.remove();
    answer.remove();
    if (!signal.aborted) {
      $("status").textContent = error.message;
      $("text").value ||= content;
    }
  }
  running = null;
  $("send").disabled = false;
};
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("form").onsubmit(event);
};
$("new").onclick = () => {
  running?.abort();
  messages = [];
  $("log").textContent = $("status").textContent = "";
};
modelName().catch((error) => $("status").textContent = error.message);
"""

PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>lmkiln chat</title>
<style>{STYLE}</style>
<header><h1 id="model">lmkiln</h1></header>
<main id="log" role="log"></main>
<div id="status" role="status"></div>
<form id="form">
<textarea id="text" rows="2" aria-label="Message" placeholder="Message" autofocus></textarea>
<button id="send" type="submit">Send</button>
<button id="new" type="button">New chat</button>
</form>
<script>{SCRIPT}</script>
</html>
"""


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; connect-src 'self'; script-src {_allowed(SCRIPT)}; "
    f"style-src {_allowed(STYLE)}; frame-ancestors 'none'"
)
