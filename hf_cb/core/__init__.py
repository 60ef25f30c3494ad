"""Plain records, which every other layer shares."""
