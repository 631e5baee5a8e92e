"use strict";

// Draws the figures from the top down, and lets the page be read meanwhile.
(async () => {
  const template = JSON.parse(document.getElementById("plot-template").textContent);
  const config = { displayModeBar: false, responsive: true, showTips: false, typesetMath: false };
  for (const plot of document.querySelectorAll(".plot")) {
    const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
    await Plotly.newPlot(plot, data, { ...layout, template }, config);
    await new Promise((resolve) => setTimeout(resolve));
  }
  document.body.classList.add("drawn");
})();
