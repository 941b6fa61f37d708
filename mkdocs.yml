site_name: tensorbridge
site_description: Move an array between NumPy, PyTorch, JAX, TensorFlow, MXNet, CuPy and MLX.
site_dir: build/site
use_directory_urls: false # so that the pages also open from disk
exclude_docs: site/*.py

theme:
  name: material
  font: false # web fonts would be fetched from another host
  icon:
    logo: material/bridge
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Use dark colours }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Use light colours }
extra_css: [site/manual.css]

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

hooks: [docs/site/repository_pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/site/reference.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            docstring_section_style: list
            line_length: 76
            merge_init_into_class: true
            show_labels: false
            show_overloads: false
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Tutorial: index.md
  - installing.md
  - Converting:
      - converting.md
      - ownership.md
      - values.md
      - trees.md
      - buffers.md
      - sources.md
      - sparse.md
  - Training loops:
      - devices.md
      - prefetch.md
      - watch.md
      - prediction.md
      - Avoid waits: sync.md
      - processes.md
  - Differentiating:
      - gradients.md
      - models.md
  - Writing a library:
      - Serve every framework: libraries.md
      - Recipes: recipes.md
      - plugins.md
  - Before you depend on it:
      - performance.md
      - Run the benchmarks: benchmarking.md
      - limits.md
      - stability.md
      - repository/CHANGELOG.md
  - Reference:
      - tensorbridge: api.md
      - tensorbridge.testing: api-testing.md
      - tensorbridge.bench: api-bench.md
      - tensorbridge.backends: api-backends.md
      - sharing.md
      - glossary.md
  - Working on it:
      - architecture.md
      - repository/CONTRIBUTING.md
