"""HTML reports, tables and figures, built from run directories without importing torch."""

from swarmfit.report import terminal
from swarmfit.report.page import PAGE_FILE_NAME
from swarmfit.report.run_page import write_run
from swarmfit.report.sweep import Sweep
from swarmfit.report.sweep_page import write_sweep

__all__ = ["PAGE_FILE_NAME", "Sweep", "terminal", "write_run", "write_sweep"]
