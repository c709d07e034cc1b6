"""The slow imports that the fork server makes once for all of its child processes."""

import gc

import pyarrow.parquet  # noqa: F401
import sklearn.ensemble  # noqa: F401
import timm  # noqa: F401
import torch._dynamo  # noqa: F401

import oodscope.cli.main
import oodscope.models.inference.network  # noqa: F401
import oodscope_dashboard.server.main  # noqa: F401

# Otherwise each child's garbage collector traverses these modules' objects, and so copies their memory pages.
gc.freeze()
