"""Saves the charts of the docs."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def save(figure: Figure, path: Path) -> None:
    """An SVG keeps its text as text, and is the same file whenever the figures are."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def plot_speeds(speeds: dict[str, dict[str, float]], path: Path) -> None:
    """Tokens a second by workload and engine. Each workload is scaled to its fastest engine."""
    engines = list(dict.fromkeys(engine for rates in speeds.values() for engine in rates))
    height = 0.8 / len(engines)
    figure = Figure(figsize=(7, 1 + 0.3 * len(speeds) * len(engines)), layout="constrained")
    axes = figure.subplots()
    for index, engine in enumerate(engines):
        rows = [(row, rates) for row, rates in enumerate(speeds.values()) if engine in rates]
        bars = axes.barh(
            [row - 0.4 + (index + 0.5) * height for row, _ in rows],
            [rates[engine] / max(rates.values()) for _, rates in rows],
            height,
            label=engine,
        )
        axes.bar_label(bars, [f"{rates[engine]:.0f}" for _, rates in rows], padding=3)
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.set(xticks=[], xlim=(0, 1.1), xlabel="tokens a second; each workload has its own scale")
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    save(figure, path)
