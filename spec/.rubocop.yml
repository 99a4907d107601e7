inherit_from: ../.rubocop.yml

# A call reads best on one line with what is expected of it.
Layout/LineLength:
  Max: 150
  AllowHeredoc: true

# A plan reads best in one piece, and the order of its steps matters.
Metrics/AbcSize:
  Exclude: [support/gallery.rb]
Metrics/ModuleLength:
  Exclude: [support/gallery.rb]
Style/CombinableLoops:
  Exclude: [support/gallery.rb]
