// Which cards there are, in which sections and in what order. No DOM.
