const [filters, search, standing, level, shown] =
  ["filters", "search", "standing", "level", "shown"].map((id) => document.getElementById(id));
const models = [...document.getElementById("matrix").tBodies];

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const model of models) {
    const text = [...model.querySelectorAll("button, .findings li")].map((part) => part.textContent).join(" ");
    model.hidden = !(
      words.every((word) => text.toLowerCase().includes(word)) &&
      (!standing.value || model.dataset.standing === standing.value) &&
      (!level.value || model.dataset.short.split(" ").includes(level.value))
    );
  }
  shown.value = `${models.filter((model) => !model.hidden).length} of ${models.length} shown`;
}

// Everything starts open, so that the page is whole where scripts are blocked.
for (const model of models) {
  const button = model.querySelector("button");
  const details = model.querySelector(".details");
  button.addEventListener("click", () => {
    details.hidden = !details.hidden;
    button.setAttribute("aria-expanded", !details.hidden);
  });
  button.click();
}
filters.hidden = false;
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
filter();
