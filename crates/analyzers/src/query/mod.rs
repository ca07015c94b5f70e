//! Any question of any events: counts by key, distributions, SQL and Python.
