// Tests of the parts of datapath/link that need no network.
