from beam_tok.cli import main

main()
