"""What every page is built from: colours, words, and small widgets."""
