"""Images in rows.

An image's id is a negative number that its content decides. In a row's text, a mark with that id stands for it. Among
an example's tokens, each token that the vision tower fills has that id in place of the model's placeholder. So whatever
compares or hashes tokens, as the prefix tree does, tells images apart.
"""
