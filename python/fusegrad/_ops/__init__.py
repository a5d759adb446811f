"""A module per operator: its function, autograd, fake rule and portable formula."""
