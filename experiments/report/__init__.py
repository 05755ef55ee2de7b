"""Statistics over seeds, tables, figures and the HTML report."""
