"""The one pass that brings a dataset, as its provider ships it, to the form that sources read."""
