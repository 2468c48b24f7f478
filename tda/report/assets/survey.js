const form = document.querySelector("form");
const questions = [...form.querySelectorAll(".question")];
const { questionnaire, format } = form.dataset;
const storageKey = `${format}-${questionnaire}`;
const element = (id) => document.getElementById(id);
const answers = () => Object.fromEntries(new FormData(form));
const unanswered = () => questions.filter((question) => !question.querySelector(":checked"));

let respondent = newRespondent();

function newRespondent() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

function say(message) {
  element("status").textContent = message;
}

function restore() {
  try {
    const kept = JSON.parse(localStorage.getItem(storageKey));
    if (kept) {
      respondent = kept.respondent;
      for (const input of form.querySelectorAll("input")) input.checked = kept.answers[input.name] === input.value;
    }
  } catch {
    // Storage is disabled in this browser; `keep` reports that to the respondent.
  }
  refresh();
}

function keep() {
  refresh();
  try {
    localStorage.setItem(storageKey, JSON.stringify({ respondent, answers: answers() }));
  } catch {
    element("count").append(". This browser won't keep them if you reload.");
  }
}

function refresh() {
  const answered = questions.length - unanswered().length;
  element("progress").value = answered;
  element("count").textContent = `${answered} of ${questions.length} answered`;
  element("written").hidden = true;
  say("");
}

/** Return the answers as JSON, or null after moving to the first unanswered question. */
function finished() {
  const missed = unanswered();
  if (!missed.length) {
    return JSON.stringify({ format, questionnaire, respondent, saved: new Date().toISOString(), answers: answers() });
  }
  for (const question of missed) question.classList.add("missed");
  say(`Still to answer: ${missed.map((question) => questions.indexOf(question) + 1).join(", ")}.`);
  missed[0].querySelector("input").focus({ preventScroll: true });
  missed[0].scrollIntoView();
  return null;
}

form.addEventListener("change", (event) => {
  event.target.closest(".question").classList.remove("missed");
  keep();
});

element("download").addEventListener("click", () => {
  const text = finished();
  if (!text) return;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text, "\n"], { type: "application/json" }));
  link.download = `answers-${respondent}.json`;
  link.click();
  say(`Thank you. Look for ${link.download} among your downloads.`);
});

element("copy").addEventListener("click", async () => {
  const text = finished();
  if (!text) return;
  Object.assign(element("written"), { value: text, hidden: false }).select();
  try {
    await navigator.clipboard.writeText(text);
    say("Thank you. Your answers are copied.");
  } catch {
    say("Thank you. Copy the text below.");
  }
});

element("restart").addEventListener("click", () => {
  if (!confirm("Clear all answers? Download them first if you have not yet.")) return;
  form.reset();
  for (const question of questions) question.classList.remove("missed");
  respondent = newRespondent();
  keep();
  scrollTo(0, 0);
});

// Two tabs share one respondent's state.
addEventListener("storage", (event) => event.key === storageKey && restore());
restore();
