name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - name: Install LaTeX
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends texlive-latex-base texlive-latex-recommended
      - run: make test
