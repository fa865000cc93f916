"""Data as a run without privacy reads it."""

from privkernels import PlainConfig
from privkernels.data.manifest import Manifest
from privkernels.data.source import Options
from privkernels.data.statistics import EXACT
from privkernels.training.labelled import Labelled
from privkernels.training.setup import Given


def prepared(path, **settings):
    reader = Labelled(PlainConfig(data=str(path), image_size=8, resolution=0, **settings), Given())
    manifest = reader.prepare().manifest
    return manifest, *reader.parse(manifest)


def read(path, **settings):
    return prepared(path, **settings)[1:]


def examples_of(source):
    source.declare(Manifest(), Options(training=True))
    return source.examples(source.learn(source.with_size(source.declared, EXACT, 1), EXACT))
