"""Render HTML reports, tables and plots. User-supplied text is escaped in all of them."""
