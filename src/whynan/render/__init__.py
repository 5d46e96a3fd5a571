"""Show reports. Rendering reads findings only, so a saved report looks the same as a live one."""
