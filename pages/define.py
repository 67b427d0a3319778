"""Define: the formula, its sizes and the GPU."""

from app import listing, state, widgets

widgets.header("Define", "Write what to compute.")
listing.editor(state.asked().text, lambda text: state.change(text=text), key="formula", label="Formula")
if refusal := state.refusal():
    widgets.show_error(refusal.error)
listing.listing(state.design().source.text, key="cuda")
