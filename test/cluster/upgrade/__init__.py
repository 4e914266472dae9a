"""From the last release to this checkout: new files, the update, dumps, exports and the router."""
