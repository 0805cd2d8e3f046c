"""A schedule's learning rate search. Its only state is the run directories, so all processes agree on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flaxtune.comparison.grid import GridEntry
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.tasks.metrics.metric import Metric, find_metric


class SearchState(NamedTuple):
    """The progress of one entry's search.

    Attributes:
        candidates: those that are finished, running or next.
        best: the chosen candidate, once all are finished.
        is_at_edge: whether `best` is the highest or the lowest, and the search may not be extended further.
    """

    candidates: list[float]
    best: float | None
    is_at_edge: bool = False


def get_failure_file(run_path: Path) -> Path:
    """Return the file that holds the error message of a failed run."""
    return run_path.with_name(f"{run_path.name}.failed.txt")


def read_run_result(output_directory: Path, entry: GridEntry, candidate: float, seed: int) -> dict[str, Any]:
    """Return one run's `status`, with its scores and costs if it is done, or its `error` if it failed."""
    run_path = entry.get_run_path(candidate, seed)
    directory = RunDirectory(output_directory / run_path)
    result = {"run": run_path.as_posix()}
    if not directory.is_finished:
        failure_file = get_failure_file(directory.path)
        if failure_file.exists():
            return result | {"status": "failed", "error": failure_file.read_text("utf-8")}
        return result | {"status": "pending"}
    summary = directory.read_summary()
    phases = directory.read_record().identity["schedule"]["phases"]
    learning_rates = [
        value for phase in phases for value in phase["rates"].values() if not isinstance(value, str)
    ]
    scores = {
        f"{split}_{key}": value for split in ("val", "test") for key, value in summary.get(split, {}).items()
    }
    return {
        **result,
        "status": "done",
        "lr": max(learning_rates, default=None),
        "seconds": summary["seconds"],
        "metric": summary["selected"]["metric"],
        **scores,
        **summary["cost"],
    }


def read_search_state(output_directory: Path, entry: GridEntry, metrics: Sequence[Metric]) -> SearchState:
    """Rank the candidates by validation score on the first seed.

    While the highest or the lowest is best, the geometric progression is extended by one more beyond it.
    """
    candidates = list(entry.candidates)
    if len(candidates) == 1:
        return SearchState(candidates, candidates[0])
    while True:
        results = {
            candidate: read_run_result(output_directory, entry, candidate, entry.seeds[0])
            for candidate in candidates
        }
        if any(result["status"] == "pending" for result in results.values()):
            return SearchState(candidates, None)
        best = _select_best_candidate(results, metrics)
        ascending = sorted(candidates)
        inner_neighbor = {ascending[0]: ascending[1], ascending[-1]: ascending[-2]}.get(best)
        if not inner_neighbor or not best or results[best]["status"] == "failed":
            return SearchState(candidates, best)
        if len(candidates) == len(entry.candidates) + entry.grid.further_rates:
            return SearchState(candidates, best, is_at_edge=True)
        candidates.append(float(f"{best * best / inner_neighbor:.3g}"))


def _select_best_candidate(results: dict[float, dict[str, Any]], metrics: Sequence[Metric]) -> float:
    """Return the best by the selection metric, with the validation loss as the tie-breaker."""
    selection_name = next((result["metric"] for result in results.values() if "metric" in result), "loss")
    ranking_metrics = [find_metric(name, metrics) for name in (selection_name, "loss")]

    def get_signed_scores(candidate: float) -> list[float]:
        return [metric.merit(results[candidate].get(f"val_{metric.name}")) for metric in ranking_metrics]

    return max(results, key=get_signed_scores)
