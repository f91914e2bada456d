// Pointing at a kernel in the table or in the chart marks it in both.
document.getElementById("time")?.addEventListener("pointerover", (event) => {
  const kernel = event.target.closest("[data-kernel]")?.dataset.kernel;
  for (const rowOrDot of event.currentTarget.querySelectorAll("[data-kernel]")) {
    rowOrDot.classList.toggle("marked", rowOrDot.dataset.kernel === kernel);
  }
});
