from meshtrace.cli import main

raise SystemExit(main())
