# The recommended settings, which are the code's defaults.
name: default
