"""The English that the prompt reader knows before it meets a game. The studio's encoder extends it to other words.

A sentence encoder puts "near" beside "far", and "few" beside "many". So words of degree are listed here, by scale.
"""

NONE, LOW, MIDDLE, HIGH = range(4)

STOPS = ", . ; ! ? / & + ( ) but with yet while plus then although though whereas"
JOINS = "and or"
LINKS = "in on at to for from between into onto around along across through throughout inside within who which where"
ARTICLES = "a an the"
GLUE = "of is are be it that there has have level map"  # These add nothing even to a phrase of the judge's.
# The first kind negates only the words that follow it at once, and the second reaches across others.
DETERMINERS = "no without nothing nobody neither nor except lacking minus"
NEGATIONS = (
    "not never avoid dont remove delete drop lose skip omit exclude eliminate ditch replace swap trade unequip disable"
)
QUANTITY_NOUNS = "number amount count quantity total distance length size deal"
FILLERS = """
    completely totally absolutely entirely utterly incredibly especially
    being it's its that's this these those there's having should must can could
    would will shall may might need do does i i'd i'm we we'd me us you let let's want like prefer please make create
    generate give get put place keep add include use show build design set turn change fill split contain feature take
    go throw start stand sit lie hide spawn so too very really quite rather fairly pretty super extremely just only
    even still also all any each both every whole entire as possible well right exactly precisely roughly
    approximately about something anything someone somebody anyone thing kind sort type stage layout board
    world game space area character person he she they him her his them their wear hold carry wield equip arm hand
    dress clad armed step move cell tile square unit point piece side together other another whatsoever overall out up
    down than fight collect jump beat defeat find reach cross play solve solvable player
"""

# For each scale, the words for little, a middling degree and much. A word may be on several.
SCALES = {
    "amount": (
        "few fewer couple handful little bit sparse scarce rare occasional scant meagre meager limited hardly barely "
        "scarcely poor thin scattered smattering sprinkling lone seldom infrequent uncommon shortage",
        "some several multiple various",
        "many much lots plenty loads tons heaps piles masses numerous countless endless multiple several abundant "
        "abundance plentiful ample rich dense thick full packed crowded crammed cluttered stuffed loaded covered swarm "
        "horde army bunch dozens hundreds teeming crawling infested overrun riddled littered flooded brimming galore "
        "everywhere frequent often mostly generous heavy herd flock crowd legion multitude common",
    ),
    "magnitude": (
        "low lower less least minimal minimum reduce decrease slight",
        "medium average moderate middling mid middle ordinary normal typical standard regular modest reasonable decent "
        "intermediate",
        "high higher more most maximal maximum max great extreme increase extra",
    ),
    "size": (
        "small tiny little mini compact tight cramped narrow confined thin claustrophobic",
        "",
        "big large huge enormous giant vast massive immense open spacious roomy wide broad expansive sprawling airy",
    ),
    "length": (
        "short shorten brief quick",
        "",
        "long lengthy lengthen extended prolonged marathon endless forever",
    ),
    "distance": (
        "near nearby close beside adjacent neighbouring neighboring alongside by",
        "",
        "far further farther distant remote apart away opposite separated miles",
    ),
    "height": ("low short", "", "high tall towering lofty"),
    "difficulty": (
        "easy simple gentle relaxed casual forgiving trivial beginner effortless",
        "",
        "hard difficult challenging tough tricky brutal punishing demanding expert complex",
    ),
    "danger": (
        "safe harmless peaceful calm secure",
        "",
        "dangerous risky perilous deadly hazardous treacherous lethal",
    ),
    "speed": ("slow sluggish plodding lumbering", "", "fast quick swift speedy rapid nimble agile"),
    "strength": ("weak feeble frail puny fragile", "", "strong powerful mighty muscular burly brawny tough sturdy"),
    "weight": ("light lightweight", "", "heavy bulky hefty"),
    "brightness": ("dark dim gloomy shadowy murky unlit", "", "bright lit light sunny"),
    "wetness": ("dry arid parched", "", "wet rainy damp soaked"),
    "temperature": ("cold icy frozen snowy", "", "hot warm fiery scorching"),
    "curvature": ("straight direct linear", "", "winding twisting twisty curvy meandering crooked zigzag"),
    "slope": ("flat smooth", "", "hilly steep bumpy rugged uneven rough mountainous rolling"),
    "fairness": ("unfair unbalanced lopsided unequal", "", "fair balanced equal"),
}
NOTHING = "none zero free devoid absent"  # Words for an amount of none.
MEASURING_SCALES = frozenset(["amount", "magnitude", "size", "length", "distance", "height"])  # These suit any noun.

# Things that many games have. The words of a line can stand for each other.
COLOURS = """
    red crimson scarlet ruby
    blue azure navy sapphire
    green emerald olive
    yellow gold golden
    blond blonde yellow
    purple violet magenta
    grey gray silver steel iron metal
    white ivory
    black
    brown
    orange
    pink
    cyan teal turquoise
"""
THINGS = """
    enemy monster foe opponent adversary villain baddie creature beast mob guard goblin zombie demon hostile combat
    ally friend companion villager
    boss
    hero player protagonist
    start entrance beginning spawn
    exit goal finish
    door gate doorway
    window ceiling roof
    key
    wall barrier obstacle block fence
    maze labyrinth
    path route way walk trail road journey trip trek solution
    track road course circuit
    corridor passage hallway hall tunnel
    room chamber
    cave cavern chamber grotto
    region zone area section
    ground floor terrain land
    gap hole pit chasm
    trap hazard spike
    turn bend curve corner
    loop cycle
    coin treasure gold loot money gem
    resource supply material mineral ore
    water lake sea ocean river
    lava magma
    tree forest
    mountain hill peak
    base camp headquarters
    box crate
    man male boy guy
    woman female girl lady
    elf elven elvish
    dwarf dwarven dwarves
    warrior fighter knight soldier barbarian
    mage wizard sorcerer witch magician
    rogue thief assassin
    archer ranger hunter
    weapon
    sword blade sabre
    dagger knife
    spear lance pike
    staff wand rod
    hammer mallet maul
    axe hatchet
    bow longbow
    gun rifle pistol
    shield buckler
    armour armor
    robe gown
    cloak cape mantle
    hat cap headgear
    helmet helm
    boot shoe footwear
    glove gauntlet
    trousers pants
"""

# Kinds of a thing. Each can stand for the thing, but not for another kind.
EXAMPLES = {"enemy": "orc skeleton spider troll ogre bandit slime ghoul wolf rat undead minion", "path": "step move"}

# Runs of words, and the plainer words that they stand for.
IDIOMS = {
    "few": "almost no, next to no, nearly no, one or two, or two, go easy on, light on, "
    "the odd, cut down on, cut back on",
    "many": "a lot, lots and lots, quite a few, great deal, good deal, all over, around every corner",
    "no": "get rid of, free of, leave out, take away, take out, take off, turn off, switch off, not a single, "
    "not one, not even one",
    ", not": "instead of, rather than, anything but, other than, apart from",
    "near": "next to, side by side, within reach, within easy reach, within arm's reach",
    "far": "nowhere near, out of reach, other side, other end",
    "long": "take ages",
    "far from": "long way from, long way away, some distance",
    "steps": "steps long, moves long, cells long, tiles long",
    "one": "single",
    "6": "half a dozen",
    "enemy": "bad guy",
    "no weapon": "unarmed, empty handed",
    "no armour": "unarmoured, unarmored",
    "no boots": "barefoot",
    "no hair": "bald",
    "blond hair": "blond, blonde",
    "red hair": "redhead, ginger",
    "": "way too, his head, her head, their head, the place, the way, each other, of length",
}

UNITS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen
"""
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
MULTIPLES = {"dozen": 12, "hundred": 100, "thousand": 1000}
