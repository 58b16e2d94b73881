"""JavaScript that lists what a reader could not read on the open page."""

_TEXTS = """
    const texts = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        const node = walker.currentNode, range = new Range(), words = node.data.trim();
        range.selectNode(node);
        const boxes = [...range.getClientRects()].filter(box => box.width > 1);
        if (words && boxes.length) texts.push({element: node.parentElement, words, boxes});
    }
"""

LAYOUT_FAULTS = (
    "(() => {"
    + _TEXTS
    + """
    const faults = [], lines = [];
    for (const {element, words, boxes} of texts) {
        const frame = (element.closest('.scroll, section') ?? document.body)
            .getBoundingClientRect();
        for (const box of boxes) {
            if (box.left < frame.left - 1 || box.right > frame.right + 5)
                faults.push(`cut off: ${words}`);
            // A font's box is taller than its letters.
            const middle = (box.top + box.bottom) / 2;
            lines.push({words, left: box.left, right: box.right, middle});
        }
    }
    lines.sort((a, b) => a.middle - b.middle);
    lines.forEach((a, index) => {
        for (let b; (b = lines[++index]) && b.middle - a.middle < 11; )
            if (Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1)
                faults.push(`overprinted: ${a.words} and ${b.words}`);
    });
    return faults;
})()"""
)

# Below the contrast of 4.5 that WCAG asks for.
PALE_TEXT = (
    "(() => {"
    + _TEXTS
    + """
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3)
        .map(value => ((value / 255 + 0.055) / 1.055) ** 2.4)
        .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
    const ground = element => {
        const colour = element ? getComputedStyle(element).backgroundColor : 'rgb(255, 255, 255)';
        return colour.startsWith('rgb(') ? colour : ground(element.parentElement);
    };
    return texts.filter(({element}) => {
        const ratio = light(getComputedStyle(element).color) / light(ground(element));
        return Math.max(ratio, 1 / ratio) < 4.5;
    }).map(text => text.words);
})()"""
)
