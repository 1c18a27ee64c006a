"""The values that everything else works with: errors, options, layouts, routing and samples."""
