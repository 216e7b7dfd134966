// Watches the server, and shows its state, its models and its gauges.

import { apiKey, chatModels, gauges, health } from "./client.js";
import { $, setText } from "./dom.js";

const POLL_MS = 1000;
const RETRYING = "This page keeps trying.";
// For each state: the header's word, its colour, and the line above the message box.
const STATES = {
  ready: ["Ready", "good", ""],
  loading: ["Loading", "wait", "The model is loading. A first start also downloads and converts it."],
  restarting: ["Restarting", "wait", "The model's worker failed, and is being restarted."],
  draining: ["Shutting down", "wait", "The server is finishing its replies, and takes no new messages."],
  locked: ["Needs a key", "wait", ""],
  chatless: ["Ready", "good", "None of this server's models generates text, so there is nothing to chat with."],
  down: ["Not connected", "bad", ""],
};

export class Status extends EventTarget {
  state = "";
  #cards = [];
  #refusedKey = null; // not tried again, so that the server's log does not fill with 401s
  #latest = Promise.resolve();

  constructor(preferredModel) {
    super();
    this.preferredModel = preferredModel;
    $("models").oninput = () => {
      this.preferredModel = $("models").value;
      this.#showModels();
      this.refresh();
    };
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  get card() {
    return this.#cards.find((card) => card.id === this.preferredModel) ?? this.#cards[0];
  }

  async watch() {
    if (!document.hidden) await this.refresh();
    setTimeout(() => this.watch(), POLL_MS);
  }

  /** In turn, so that an old answer cannot overwrite a newer one. */
  refresh() {
    return (this.#latest = this.#latest.then(() => this.#refresh()));
  }

  async #refresh() {
    let state, cause, measured;
    try {
      state = await this.#findState();
      measured = await gauges().catch(() => null);
    } catch (failure) {
      [state, cause] = ["down", `${failure.message} ${RETRYING}`];
    }
    if (["down", "loading", "locked"].includes(state)) this.#cards = []; // they may be others next
    if (state !== "locked") this.#refusedKey = null;
    const [word, tone, notice] = STATES[state];
    setText($("state"), word);
    setText($("notice"), cause ?? notice);
    document.body.dataset.tone = tone;
    this.#showModels();
    showGauges(measured);
    const previous = this.state;
    this.state = state;
    this.dispatchEvent(new CustomEvent("refresh", { detail: { previous } }));
  }

  async #findState() {
    const { status, models } = await health();
    if (!["ready", "degraded"].includes(status)) return status in STATES ? status : "down";
    const key = apiKey.value;
    if (key === this.#refusedKey) return "locked";
    try {
      this.#cards = await chatModels();
    } catch (failure) {
      if (failure.kind === "refused") return this.state || "loading"; // it changed just now
      if (failure.kind !== "key") throw failure;
      this.#refusedKey = key;
      return "locked";
    }
    if (!this.card) return "chatless";
    // A model's state is under its first name.
    const firstName = this.#cards.find(({ root }) => root === this.card.root).id;
    return models?.[this.card.id] ?? models?.[firstName] ?? "ready";
  }

  #showModels() {
    const { card } = this, names = this.#cards.map(({ id }) => id), choice = $("models");
    if (String(names) !== String([...choice.options].map(({ value }) => value))) {
      choice.replaceChildren(...names.map((name) => new Option(name, name)));
    }
    if (card && choice.value !== card.id) choice.value = card.id;
    choice.hidden = names.length < 2;
    setText($("model"), ($("model").title = names.length === 1 ? card.id : ""));
    setText($("formats"), card ? describe(card) : "");
  }
}

function describe(card) {
  const context = card.max_model_len.toLocaleString("en");
  return `${card.backend} back end · ${card.weights} weights · ${card.kv_cache_dtype} KV cache · ${context} tokens`;
}

function showGauges(measured) {
  const sum = (values) => String(values.reduce((total, value) => total + value, 0));
  setText($("running"), measured ? sum(measured.running) : "–");
  setText($("waiting"), measured ? sum(measured.waiting) : "–");
  setText($("cache"), measured ? `${(100 * Math.max(0, ...measured.cacheUsage)).toFixed(1)}%` : "–");
}
