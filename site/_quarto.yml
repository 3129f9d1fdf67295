# tools/build_site.py adds the sidebar, from the table of chapters in nbs/index.ipynb and of pages in README.md.
project:
  type: website
  output-dir: _site
website:
  title: The Literate Engine
  description: An LLM serving engine, written as a book
  search: true
  page-navigation: true
execute:
  enabled: false  # the outputs are those that the notebooks store, which `make test` checks
format:
  html:
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations-smart
    theme: default
    css: style.css
    toc: true
    html-math-method: mathml  # so that a page needs no other host
    grid:
      body-width: 1000px  # a line of code has up to 120 characters
