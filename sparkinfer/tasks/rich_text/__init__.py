"""Takes real text apart for translation, and puts it together again with its markup and protected spans."""
