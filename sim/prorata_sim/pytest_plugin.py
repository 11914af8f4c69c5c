"""Fixtures for the tests of a framework. pytest finds them wherever prorata is installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from prorata_sim.cluster import Cluster


@pytest.fixture
def prorata_settings() -> Mapping[str, object]:
    """The keys of `prorata.yaml` for `prorata_cluster`. Override or parametrize it."""
    return {}


@pytest.fixture
def prorata_cluster(prorata_settings: Mapping[str, object]) -> Iterator[Cluster]:
    """A simulated cluster with no agents yet. All its state is validated at the end."""
    from prorata_sim.cluster import Cluster

    with Cluster(prorata_settings) as cluster:
        yield cluster
