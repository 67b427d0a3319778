// The browser's half of app/ui/live_chart.py.

function loadPlotly(address) {
  window.nautilusPlotly ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: address });
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => {
      window.nautilusPlotly = undefined;
      reject(new Error(`${address} could not be loaded`));
    };
    document.head.append(script);
  });
  return window.nautilusPlotly;
}

// Text follows the light or dark theme, and the greys suit both.
function look(plot, hasLegend) {
  const style = getComputedStyle(plot);
  const axis = { automargin: true, zeroline: false, gridcolor: "rgba(138, 147, 166, 0.2)" };
  return {
    font: { family: style.fontFamily, size: 12, color: style.color },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 56, r: 10, t: hasLegend ? 44 : 24, b: 48 }, // a margin that must grow has Plotly draw all again
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hoverlabel: { bgcolor: "#283041", bordercolor: "#283041", font: { family: style.fontFamily, color: "#f2f4f8" } },
    xaxis: { ...axis, showgrid: false, showline: true, linecolor: "rgba(138, 147, 166, 0.5)" },
    yaxis: axis,
  };
}

async function draw(plot) {
  const Plotly = await loadPlotly(plot.wanted.library);
  const state = [plot.wanted.figure, plot.clientWidth, getComputedStyle(plot).color].join();
  if (!plot.clientWidth || state === plot.drawn) return;
  const first = plot.drawn === undefined;
  plot.drawn = state;
  const { data, layout } = JSON.parse(plot.wanted.figure);
  Object.assign(layout, { width: plot.clientWidth, template: { layout: look(plot, data.filter((trace) => trace.showlegend !== false).length > 1) } });
  Plotly.react(plot, data, layout, { displayModeBar: false });
  if (first) plot.on("plotly_click", ({ points: [point] }) => point.customdata && plot.report("click", point.customdata[0]));
}

export default function ({ parentElement, data, setTriggerValue }) {
  const plot = (parentElement.plot ??= parentElement.appendChild(document.createElement("div")));
  Object.assign(plot, { wanted: data, report: setTriggerValue });
  const resizing = new ResizeObserver(() => draw(plot)); // which also fires once at the start
  plot.resizing?.disconnect();
  plot.resizing = resizing;
  resizing.observe(plot);
  return () => resizing.disconnect();
}
