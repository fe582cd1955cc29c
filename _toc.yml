format: jb-book
root: book/index
parts:
  - caption: Experiments
    chapters:
      - file: notebooks/depth
  - caption: Manual
    chapters:
      - file: book/start
      - file: book/inference
      - file: book/images
      - file: book/running
      - file: book/api
      - file: book/architecture
      - file: book/performance
      - file: book/references
