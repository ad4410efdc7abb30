"""Raise the garbage collection threshold at the startup of each test subprocess.

With the default threshold, collection takes half of the import time of torch and Lightning.
"""

import gc

gc.set_threshold(500_000)
