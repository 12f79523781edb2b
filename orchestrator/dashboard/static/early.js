// Runs before the first paint, so that the page never flashes in the wrong theme.
document.documentElement.dataset.theme =
  localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

// Plotly is large. The pages with curves load it while their data is on its way.
if (location.pathname.startsWith("/campaigns/")) {
  window.plotlyReady = new Promise((onload, onerror) => {
    document.head.append(
      Object.assign(document.createElement("script"), { src: "/static/plotly.min.js", onload, onerror }),
    );
  });
}
