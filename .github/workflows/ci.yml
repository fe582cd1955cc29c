name: Test, and publish the book
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

# With CI set, a test fails if it lacks the reference values or the full data sets. They are not
# in the repository, so here the variable is unset and those tests skip.
jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        target: [test, installs WHICH="wheel git", installs WHICH=oldest, installs WHICH=newest]
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: env -u CI make ${{ matrix.target }}

  book:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: make book JOBS=2
      - uses: actions/upload-pages-artifact@v3
        with: {path: _build/html}

  # Needs Pages to be set to "GitHub Actions" in the repository's settings.
  publish:
    if: github.event_name == 'push'
    needs: [test, book]
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
