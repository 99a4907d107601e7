inherit_from: ../.rubocop.yml

# A call reads best on one line with what is expected of it.
Layout/LineLength:
  Max: 150
  AllowHeredoc: true
