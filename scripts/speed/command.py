"""`recallrl speed`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from recallrl.scripts import display

AgentSuite = Literal["jax", "cartpole", "minigrid", "default-shapes", "image", "predict", "gpu-paths", "gpu-jax"]
Suite = Literal[AgentSuite, "sequence-training", "sequence-streaming"]


@dataclass(frozen=True)
class Speed:
    """Time agents against JAX and RecurrentPPO, and sequence models against torch's layers. Use an idle machine."""

    suites: tuple[Suite, ...] = ()
    """By default all but the gpu suites on a CPU, and all but jax on a GPU."""
    repeats: int = 3
    """The number of timed iterations after the warm-up; the median is reported."""
    device: str = "cpu"
    jax_python: Path | None = None
    """An interpreter that has jax, for the suites jax and gpu-jax; by default this one, if it has jax."""
    timeout: float | None = None
    """Seconds after which one agent's measurement fails. The other measurements still run."""
    dry_run: bool = False
    """Shrink the agents' workloads, to check only that the suites run."""
    out: Path | None = None
    """A CSV file for the results, rewritten after each measurement."""

    def run(self) -> None:
        from recallrl.experiments.report.tables import write_csv
        from recallrl.scripts.speed.suites import SuiteRunner, format_row

        runner = SuiteRunner(self.repeats, self.device, self.jax_python, self.timeout, self.dry_run)
        csv_rows = []
        for title, rows in runner.run_suites(self.suites):
            table = []
            for row in rows:
                table.append(format_row(row))
                csv_rows.append({"work": title, **row})
                if self.out:
                    self.out.parent.mkdir(parents=True, exist_ok=True)
                    write_csv(self.out, csv_rows)
            if table:
                display.show_table(title, table)
        if runner.failures:
            raise ValueError(f"{len(runner.failures)} measurement(s) failed: {'; '.join(runner.failures)}")
