"""Files that are given by an address. Work on local paths imports none of this."""
