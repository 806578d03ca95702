"""One reader for each format of sample file. Conversion, export and evaluation share them."""
