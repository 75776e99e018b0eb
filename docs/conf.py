"""Settings for `make docs`. Sphinx reads from the repository's root, so that the pages' links also work on GitHub."""

import re

import ropewalk

project, release = "ropewalk", ropewalk.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["*.md", "docs/*"]
root_doc = "docs/index"
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints_format = "short"
python_maximum_signature_line_length = 100
html_theme_options = {"page_width": "1200px"}


def hide_private_parameters(app, what, name, value, options, signature, returns):
    return signature and re.sub(r"\b_\w+: [^,]*, ", "", signature), returns


def setup(app):
    app.connect("autodoc-process-signature", hide_private_parameters)
