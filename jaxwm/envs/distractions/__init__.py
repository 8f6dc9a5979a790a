"""The Distracting Control Suite (Stone et al. 2021), for any dm_control task."""
