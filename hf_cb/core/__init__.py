"""The core holds plain records, which every other layer shares."""
