"""The studio's datasets: which samples of the vault's shards are fit to use, and named versions of that set."""

from peerloom.datavault.datasets.catalog import Catalog, CatalogEntry, Ending
from peerloom.datavault.datasets.episodes import RecordedEpisode
from peerloom.datavault.datasets.history import DatasetVersion
from peerloom.datavault.datasets.summaries import EpisodeSummary

__all__ = ["Catalog", "CatalogEntry", "DatasetVersion", "Ending", "EpisodeSummary", "RecordedEpisode"]
