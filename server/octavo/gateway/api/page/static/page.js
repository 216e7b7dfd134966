// The conversation: sending a message, and keeping everything over a reload.

import { apiKey, chatChunks, curlCommand } from "./client.js";
import { $, copy, setText } from "./dom.js";
import { Status } from "./status.js";
import { TurnView } from "./transcript.js";

const STORE = `octavo ${location.pathname}`; // a proxy may put several servers on one origin
const SAMPLING = [...$("sampling").querySelectorAll("input")];
const FIELDS = [...SAMPLING, $("system"), $("message")];

const saved = load();
const status = new Status(saved.model);
let turns = saved.turns ?? [];
let underWay = null; // aborts the reply that is streaming

function load() {
  try {
    return JSON.parse(sessionStorage[STORE]);
  } catch { // nothing is saved, or the browser forbids it
    return {};
  }
}

function save() {
  const fields = Object.fromEntries(FIELDS.map(({ id, value }) => [id, value]));
  sessionStorage[STORE] = JSON.stringify({ turns, fields, key: apiKey.value, model: status.preferredModel });
}

/** What is no number goes as text, for the server to refuse by name. */
function numberIn({ value, inputMode }) {
  const text = inputMode === "decimal" ? value.trim().replace(",", ".") : value.trim();
  if (/^-?\d+$/.test(text) && !Number.isSafeInteger(+text)) return JSON.rawJSON?.(String(BigInt(text))) ?? text;
  return Number.isFinite(+text) ? +text : text;
}

function requestBody(history, question) {
  const system = $("system").value;
  const messages = [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...history.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]),
    { role: "user", content: question },
  ];
  const given = SAMPLING.filter((input) => input.value.trim()).map((input) => [input.id, numberIn(input)]);
  return { model: status.card?.id, messages, ...Object.fromEntries(given), stream: true };
}

function showTurns() {
  $("log").replaceChildren();
  for (const turn of turns) new TurnView(turn);
}

/** For the message being typed, or else the last one sent. */
function showCurl() {
  const typed = $("message").value, last = turns.at(-1);
  const body = last && !typed ? requestBody(turns.slice(0, -1), last.question) : requestBody(turns, typed || "Hello");
  setText($("curl"), curlCommand(body));
}

/** Stop has a place of its own, so that a double click on Send cannot land on it. */
function showButtons() {
  if (!underWay && document.activeElement === $("stop")) $("message").focus();
  $("stop").hidden = !underWay;
  $("send").ariaDisabled = Boolean(underWay); // `disabled` would drop the focus
}

/** Fills the turn in, and returns the finish reason. */
async function stream(body, view, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const started = performance.now();
  let first, finishReason;
  $("first").textContent = $("speed").textContent = "–";
  for await (const { choices: [choice], usage } of chatChunks({ ...body, stream_options }, signal)) {
    view.turn.reasoning += choice?.delta.reasoning ?? "";
    view.turn.answer += choice?.delta.content ?? "";
    finishReason ??= choice?.finish_reason;
    view.update({ isStreaming: true });
    const now = performance.now(), tokens = usage.completion_tokens;
    first ??= { at: now, tokens };
    setText($("first"), `${Math.round(first.at - started)} ms`);
    if (tokens > first.tokens && now > first.at) {
      setText($("speed"), `${((1000 * (tokens - first.tokens)) / (now - first.at)).toFixed(1)} tokens/s`);
    }
  }
  return finishReason;
}

function noteFor({ reasoning, answer }, finishReason) {
  if (finishReason === "length") return "Cut off at the limit on tokens.";
  if (answer.trim()) return "";
  return reasoning ? "The model gave only its reasoning." : "The model's reply was empty.";
}

async function send(question) {
  const body = requestBody(turns, question), { signal } = (underWay = new AbortController());
  const turn = { question, reasoning: "", answer: "", html: null, note: "Cut off when the page was left." };
  const view = new TurnView(turn);
  turns.push(turn);
  view.update({ isStreaming: true });
  $("message").value = $("error").textContent = "";
  showButtons();
  showCurl();
  try {
    turn.note = noteFor(turn, await stream(body, view, signal));
  } catch (failure) {
    if (signal.aborted) {
      turn.note = signal.reason;
    } else if (turn.reasoning || turn.answer) {
      turn.note = `Cut off. ${failure.message}`;
    } else { // give the message back, to be sent again
      turns.pop();
      view.remove();
      $("message").value = [question, $("message").value].filter(Boolean).join("\n");
      $("error").textContent = `Not sent. ${failure.message}`;
    }
    status.refresh();
  }
  underWay = null;
  view.update();
  showButtons();
  showCurl();
}

$("chat").onsubmit = (event) => {
  event.preventDefault();
  if (!underWay && $("message").value.trim()) send($("message").value);
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("chat").requestSubmit();
};
$("stop").onclick = () => underWay?.abort("Stopped.");
$("clear").onclick = () => {
  underWay?.abort("Stopped.");
  turns = [];
  showTurns();
  $("error").textContent = "";
  $("first").textContent = $("speed").textContent = "–";
  $("message").focus();
  showCurl();
};
$("login").onsubmit = async (event) => {
  event.preventDefault();
  apiKey.value = $("key").value.trim();
  await status.refresh();
  if (status.state !== "locked") return;
  $("error").textContent = "That is not this server's API key.";
  $("key").select();
};
$("toggle").onclick = () => ($("toggle").ariaExpanded = $("toggle").ariaExpanded !== "true");
$("copy-curl").onclick = () => copy($("curl").textContent, $("copy-curl"));
document.oninput = showCurl;
// Before the browser breaks the stream, which would pass for a fault of the server's.
window.onbeforeunload = () => void underWay?.abort("Cut off when the page was left.");
window.onpagehide = document.onvisibilitychange = save;

status.addEventListener("refresh", ({ detail: { previous } }) => {
  showCurl();
  if (status.state === previous) return;
  const isLocked = status.state === "locked", wasTypingKey = $("login").contains(document.activeElement);
  $("login").hidden = !isLocked;
  if (isLocked && !$("message").value) $("key").focus();
  if (!isLocked && wasTypingKey) $("message").focus();
  if (document.body.dataset.tone !== "good") return;
  $("error").textContent = $("key").value = "";
  if (previous && !underWay && turns.some(({ answer, html }) => answer && !html)) showTurns();
});

apiKey.value = saved.key ?? "";
for (const field of FIELDS) field.value = saved.fields?.[field.id] ?? "";
showTurns();
showCurl();
status.watch();
