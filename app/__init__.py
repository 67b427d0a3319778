"""The studio: figures and widgets over the compiler. The pages in `pages/` put them together."""
