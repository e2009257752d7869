"""Imported last by the fork server, so that its children do not sweep torch's million objects."""

import gc

gc.freeze()
