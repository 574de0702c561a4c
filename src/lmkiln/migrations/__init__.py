"""All that lmkiln knows of its earlier releases, 308cee8 and f1ca3a4.

`workspace` upgrades a workspace's files, once. `recipes` says how those releases wrote a recipe,
and with that `results` finds what they stored and files it under the recipe as it is written now.
"""
