"""Tables, figures and the HTML page, made from run folders. Needs no torch."""
